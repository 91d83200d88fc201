from tests.rig.fixtures import opencl, rig, rig_image  # noqa: F401
