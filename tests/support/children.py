"""A quick stand-in for `mobilize.export.child.in_child`."""

import pickle

from mobilize.export.child import in_child


def without_a_child(task, function, *arguments, **options):
    """Runs the function in this process. If it raises, a real child runs it again, so errors are the real ones."""
    try:
        items = list(function(*pickle.loads(pickle.dumps(arguments))))
    except Exception:
        items = in_child(task, function, *arguments, **options)
    yield from items
