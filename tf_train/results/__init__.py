"""The stores of outcomes and scores."""
