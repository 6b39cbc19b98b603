"""Dynamic programming: solving a known model, with a proven bound on the error.

Start with `bellman.py` and `iteration.py`, which hold the textbook's operators and algorithms. `solvers.py`
is the way in. The references to Puterman are to Markov Decision Processes (1994).
"""
