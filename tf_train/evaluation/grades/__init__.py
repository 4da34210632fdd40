"""Grade stored responses: again by the rules, by the judge, and by the reward model."""
