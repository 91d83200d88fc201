"""A GPU for the rig's phones: Mesa's software OpenCL, posing as an Adreno or a Mali.

The runtime then picks that maker's kernels. No maker's compiler or extension runs, and the times mean nothing.
"""
