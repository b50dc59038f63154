"""`torchferry doctor`: watch every loader of an unchanged program, then say what is wrong and what is slow.

    session --starts--> the program --sitecustomize, entry--> watch, in each rank and worker
                                                                 | records, one journal a process
    terminal, page, JSON <--report-- judge <--after the run-- a private folder

Only `watch` imports torch. It adds no collective, draws from no generator and calls no sampler or dataset ahead of
the program.
"""
