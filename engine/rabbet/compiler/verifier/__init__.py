"""Checks of what each stage of the compiler has made. RABBET_VERIFY=1 turns them on.

They share no analysis with the stages, so that a mistake in one of those shows here.
"""
