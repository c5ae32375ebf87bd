"""Cases for the finite-difference check. Every module here has a list of CASES."""
