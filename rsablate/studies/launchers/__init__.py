"""One module for each option of `launcher`.

Each defines the context manager `open_launcher(request, plan, progress)`, which yields a `Launch` function.
"""
