from weightsurgery.cli import main

main()
