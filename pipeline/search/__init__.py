"""What measurement decides: thresholds by downstream error, sensitivity, and the fallback to FP32."""
