"""The pool, the worker, and a batch's way between them."""
