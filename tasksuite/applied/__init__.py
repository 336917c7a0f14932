"""Applied families. They import only the public interface, so each can serve as a template for your own."""
