import warnings

import torch
from support import in_child
from torch.optim import lr_scheduler as schedulers
from torch.optim.optimizer import register_optimizer_step_post_hook

SCHEDULES = [
    lambda o: schedulers.LambdaLR(o, lambda step: 1 / (step + 1)),
    lambda o: schedulers.MultiplicativeLR(o, lambda _: 0.5),
    lambda o: schedulers.StepLR(o, 2),
    lambda o: schedulers.MultiStepLR(o, [1, 3]),
    lambda o: schedulers.PolynomialLR(o),
    lambda o: schedulers.CosineAnnealingLR(o, 5),
    lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2),
    lambda o: schedulers.CyclicLR(o, 0.1, 1, 2, scale_fn=lambda _: 0.5),
    lambda o: schedulers.OneCycleLR(o, 1, total_steps=9),
    lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.ExponentialLR(o, 0.5)], [2]),
    lambda o: schedulers.ChainedScheduler([schedulers.ConstantLR(o), schedulers.ExponentialLR(o, 0.5)]),
    lambda o: schedulers.ReduceLROnPlateau(o, patience=0),
    lambda o: torch.optim.swa_utils.SWALR(o, 0.01),
]


def parameters():
    return [torch.nn.Parameter(torch.ones(2))]


def test_every_scheduler_drives_its_optimizer_without_a_warning():
    def rates(pairs):
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "The epoch parameter")  # Torch 2.2's SequentialLR warns about its own call.
        found = []
        for optimizer, scheduler in pairs * 4:
            optimizer.step()
            scheduler.step(1.0) if isinstance(scheduler, schedulers.ReduceLROnPlateau) else scheduler.step()
            found.append(optimizer.param_groups[0]["lr"])
        return found

    optimizers = [torch.optim.SGD(parameters(), lr=1.0, momentum=0.9) for _ in SCHEDULES]
    pairs = [(optimizer, make(optimizer)) for optimizer, make in zip(optimizers, SCHEDULES, strict=True)]
    assert in_child(rates, pairs) == rates(pairs)


def test_hooks_run_once_beside_new_ones_and_handles_remove_them():
    optimizer, seen = torch.optim.AdamW(parameters()), []
    schedulers.StepLR(optimizer, 1)
    events = [f"{event}_{when}" for event in ("step", "state_dict", "load_state_dict") for when in ("pre", "post")]
    for event in events:
        getattr(optimizer, f"register_{event}_hook")(lambda *_, event=event: seen.append(event))
    handle = optimizer.register_step_pre_hook(lambda *_: seen.append("removed"))

    def use():
        handle.remove()
        optimizer.register_step_pre_hook(lambda *_: seen.append("new"))
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        return seen

    with register_optimizer_step_post_hook(lambda *_: seen.append("global")):
        assert in_child(use) == ["step_pre", "new", "step_post", "global", *events[2:]]


def test_an_optimizer_keeps_the_attributes_that_its_step_needs():
    def minimise(optimizer, point):
        def loss():
            optimizer.zero_grad()
            (value := (point - 3).square().sum()).backward()
            return value

        optimizer.step(loss)
        return point.detach()

    [point] = parameters()
    torch.testing.assert_close(in_child(minimise, torch.optim.LBFGS([point]), point), torch.full((2,), 3.0))
