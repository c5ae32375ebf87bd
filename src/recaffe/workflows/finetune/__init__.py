"""From a folder of photos to a deployable classifier."""
