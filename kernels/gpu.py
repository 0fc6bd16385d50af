def unavailable(): return None
def description(): return {}
def finish_case(seen): pass
def prepare_torch(): pass
def adapt_sglang(): pass
