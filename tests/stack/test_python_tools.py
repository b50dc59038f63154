"""`torchferry run` beside the other things that hook into Python."""

import coverage
import pytest
from support import PYTHON, RUN, succeed, write_script

FIRST_BATCH = """
    from torch.utils.data import DataLoader

    def first_batch(collate_fn):
        [batch] = DataLoader(range(4), 4, num_workers=1, collate_fn=collate_fn, multiprocessing_context="spawn")
        return batch
"""


@pytest.fixture
def work(tmp_path):
    write_script(tmp_path, FIRST_BATCH, "loading.py")
    return tmp_path


def test_another_sitecustomize_runs_once_and_is_in_force_in_workers(work):
    (site := work / "site").mkdir()
    write_script(site, "import builtins; builtins.RUNS = getattr(builtins, 'RUNS', 0) + 1", "sitecustomize.py")
    script = """
        import sitecustomize
        from loading import first_batch

        print(sitecustomize.__file__, RUNS, first_batch(lambda _: RUNS))
    """
    done = succeed([*RUN, write_script(work, script)], env={"PYTHONPATH": str(site)})
    assert done.stdout == f"{site / 'sitecustomize.py'} 1 1\n"


def test_pytest_runs_tests_with_local_functions_and_captures_their_workers(work):
    tests = """
        import pytest
        from loading import first_batch

        @pytest.mark.parametrize("factor", [2, 3])
        def test_output(factor, capfd):
            assert first_batch(lambda rows: print("factor", factor, flush=True) or sum(rows) * factor) == 6 * factor
            assert capfd.readouterr().out == f"factor {factor}\\n"

        def test_rewritten_assertion():
            def collate_fn(rows):
                assert len(rows) == 5

            with pytest.raises(AssertionError, match="assert 4 == 5"):
                first_batch(collate_fn)
    """
    write_script(work, tests, "test_loading.py")
    assert "3 passed" in succeed([*RUN, "-m", "pytest"], cwd=work, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}).stdout


def test_pdb_stops_in_the_script_and_what_is_changed_there_reaches_the_worker(work):
    script = """
        from loading import first_batch

        def main():
            settings = {"factor": 2}
            breakpoint()
            print("total", first_batch(lambda rows: sum(rows) * settings["factor"]))

        if __name__ == "__main__":
            main()
    """
    commands = "continue\n!settings['factor'] = 7\ncontinue\nquit\n"
    assert "total 42" in succeed([*RUN, "-m", "pdb", write_script(work, script)], cwd=work, stdin=commands).stdout


MEASURED = """
    import torch
    from loading import first_batch

    def in_a_worker(rows):
        return sum(rows)

    def in_a_fork(rows):
        return max(rows)

    def in_a_rank(rank):
        print("rank", rank)

    def nowhere():
        return None

    if __name__ == "__main__":
        first_batch(in_a_worker)
        list(torch.utils.data.DataLoader(range(4), num_workers=1, collate_fn=in_a_fork, multiprocessing_context="fork"))
        torch.multiprocessing.spawn(in_a_rank)
"""


@pytest.mark.parametrize(
    ("setting", "missed"),
    [("concurrency = multiprocessing", ["return None"]), ("patch = subprocess", ["return max(rows)", "return None"])],
)
@pytest.mark.parametrize("runner", [RUN, pytest.param(PYTHON, marks=pytest.mark.slow)], ids=["run", "python"])
def test_coverage_measures_the_lines_of_children(work, runner, setting, missed):
    script = write_script(work, MEASURED)
    (work / ".coveragerc").write_text(f"[run]\nparallel = true\ninclude = {script}\n{setting}\n")
    succeed([*runner, "-m", "coverage", "run", script], cwd=work)
    measurement = coverage.Coverage(data_file=work / ".coverage", config_file=False)
    measurement.combine()
    lines = script.read_text().splitlines()
    assert [lines[number - 1].strip() for number in measurement.analysis(str(script))[2]] == missed
