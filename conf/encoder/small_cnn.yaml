name: small_cnn
