# An inverse problem: estimates a diffusivity (true value 0.15) from 40 temperature measurements.
data:
  problem: inverse
