"""The parts of a graph that are written for the GPU backend, whose time goes to launches and memory traffic."""
