"""Problems: where they come from, how each is put to a model, and how its outcome is graded."""
