"""When a script's change to a global reaches a child, and what stays tied to it."""

from support import RUN, succeed, write_script

AHEAD = """
    import copy, numpy as np, torch, torchferry

    policy = torch.nn.Linear(4, 1)
    target, rng, rounds, settings = copy.deepcopy(policy), np.random.default_rng(), [], {}

    def look(rank):
        return torch.equal(policy.weight, target.weight), rng.random(), len(rounds), len(settings)

    def evaluate():
        global rng
        rng = np.random.default_rng(0)

    def fold():
        [(_, _, seen, _)] = torchferry.spawn(look)
        rounds.append(seen)

    def main():
        first, second = torchferry.spawn(
            look,
            nprocs=1 + len(settings.setdefault("set", "x")),
        )
        assert first[0] and second[0] and first[1] != second[1] and first[2:] == (0, 1)
        for _ in range(2):
            fold()
        assert rounds == [0, 1]
        policy.load_state_dict(target.state_dict())
        evaluate()

    if __name__ == "__main__":
        main()
        rng = np.random.default_rng(1)
"""


def test_a_change_that_comes_after_the_launch_sends_nothing(tmp_path):
    succeed([*RUN, write_script(tmp_path, AHEAD)])


TIED = """
    import types, torch, torchferry

    def stepper(model):
        optimizer = torch.optim.SGD(model.parameters(), 1)
        return lambda: optimizer.step()

    enclosed, held = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    step = stepper(enclosed)
    trainer = types.SimpleNamespace(samples=[[n] for n in range(3000)], optimizer=torch.optim.SGD(held.parameters(), 1))
    flat = torch.zeros(4)
    views = {"flat": flat, "head": flat[:2]}

    def train(rank):
        (enclosed(torch.ones(1)) + held(torch.ones(1))).backward()
        step()
        trainer.optimizer.step()
        views["flat"].add_(1)
        return enclosed.bias.item(), held.bias.item(), views["head"].tolist()

    if __name__ == "__main__":
        zeros = {"weight": torch.zeros(1, 1), "bias": torch.zeros(1)}
        enclosed.load_state_dict(zeros)
        held.load_state_dict(zeros)
        views["note"] = "changed"
        assert torchferry.spawn(train) == [(-1, -1, [1, 1])]
        assert not flat.any()
"""


def test_optimizers_in_closures_and_holders_and_views_stay_tied(tmp_path):
    succeed([*RUN, write_script(tmp_path, TIED)])


TASKS = """
    import concurrent.futures, multiprocessing, numpy as np, torch

    rng, weights = None, np.zeros(1)

    def draw(_):
        return rng.random() + weights[0]

    if __name__ == "__main__":
        expected = np.random.default_rng(0).random(4)
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rng = np.random.default_rng(0)
            assert list(pool.map(draw, range(3))) == list(expected[:3])
            weights[0] = 10
            assert pool.submit(draw, 0).result() == expected[3] + 10
            rng = np.random.default_rng(0)
            assert pool.submit(draw, 0).result() == expected[0] + 10
"""


def test_a_task_replaces_a_global_only_when_the_parent_has_changed_it(tmp_path):
    succeed([*RUN, write_script(tmp_path, TASKS)])
