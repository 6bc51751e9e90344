"""The search for the cheapest plan whose expected accuracy drop is within a budget."""
