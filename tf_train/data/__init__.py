"""The one way from a user's file or a data set to rows, for training and for tasks."""
