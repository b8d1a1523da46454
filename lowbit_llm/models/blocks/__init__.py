"""The parts that families make their layers of. Most give what they add to the residual."""
