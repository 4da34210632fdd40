"""Is this answer right? One grader serves rewards and evaluation."""
