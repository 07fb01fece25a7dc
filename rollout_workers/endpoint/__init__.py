"""A user's own agent, which talks to the policy as it would to OpenAI."""
