from functools import partial


def record_stage_calls(stages):
    """Wrap `stages` in place. Returns a list that gets a (stage name, row count) for each call."""
    calls = []

    def record_call(name, stage, inputs):
        calls.append((name, len(list(inputs.values())[-1])))
        return stage(inputs)

    stages |= {name: partial(record_call, name, stage) for name, stage in stages.items()}
    return calls


def count_stage_rows(calls, stage_name):
    return sum(row_count for name, row_count in calls if name == stage_name)
