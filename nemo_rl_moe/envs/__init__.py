"""Tools and environments: what answers an episode between its turns."""
