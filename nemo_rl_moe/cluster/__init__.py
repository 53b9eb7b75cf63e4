"""The only package that imports Ray, and it does so only after `guard` has prepared the process."""
