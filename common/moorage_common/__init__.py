"""What the agent and the reconciler share. Private: no module here is a public interface."""
