"""Fine-tuning and pretraining in Paddle. Deployment never imports this package."""
