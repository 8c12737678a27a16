"""Special functions, with SciPy's meanings. Each derivative is made of ops, so any order works."""
