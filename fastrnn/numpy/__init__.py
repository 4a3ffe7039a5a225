"""The front end for steps that are written in plain NumPy: it traces them to a `StepGraph`."""
