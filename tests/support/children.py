"""A quick stand-in for `mobilize.export.child.in_child`."""

import pickle


def without_a_child(task, function, *arguments, **options):
    """Runs the function in this process. A test of how a child fails needs the fixture `real_children`."""
    yield from list(function(*pickle.loads(pickle.dumps(arguments))))
