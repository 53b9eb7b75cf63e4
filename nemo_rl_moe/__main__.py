from nemo_rl_moe.cli import main

main()
