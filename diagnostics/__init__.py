"""What `meshrun doctor` and `meshrun compile` find out without training."""
