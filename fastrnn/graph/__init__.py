"""The graph of a recurrent step, and the passes that turn it into a program for the time loop. It needs only NumPy."""
