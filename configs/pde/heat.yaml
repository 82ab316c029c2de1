# The heat equation with two sine modes, whose frequencies differ by a factor of 10.
data:
  problem: heat
