"""The operations that layers call: their torch references, their generated kernels, and backend selection."""
