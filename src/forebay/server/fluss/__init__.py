"""The Fluss protocol, for its stock clients and its Flink and Spark connectors."""
