"""The step, the loop and everything that keeps a run safe."""
