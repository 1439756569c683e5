"""The hot loops: stateless, over arrays that the caller owns and has checked."""
