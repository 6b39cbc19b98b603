"""The simulator boundary: Gymnasium's spaces, masks, time limits and batches."""
