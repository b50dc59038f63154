import torch
from support import in_child


def test_a_function_with_copied_globals_can_import_from_c():
    namespace = {"torch": torch}
    exec("def make(): return torch.tensor(2.0).item()", namespace)
    assert in_child(namespace["make"]) == 2.0
