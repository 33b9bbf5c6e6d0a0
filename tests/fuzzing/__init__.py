"""The kinds of program that tests/random_programs.py runs. Each module has a `check(dice)`."""
