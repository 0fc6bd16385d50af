def of(case, adapter): return set()
def possible(): return set()
