// Plays one episode. Each line of input is a reward and an observation's numbers, and each line of output an action.
//
//   rlexport export cartpole -o policy.c
//   c++ -O3 -I. examples/c/play.cpp policy.c -o play
//   echo 0  0.01 0.02 -0.03 0.04 | ./play
#include <iostream>
#include <memory>

#include "policy.h"

int main()
{
    // A CNN's workspace is too large for the stack.
    const std::unique_ptr<policy_workspace> workspace(new policy_workspace);
    policy_observation observation;
    policy_decision decision;
    policy_state state;
    policy_reset(&state);

    for (float reward; std::cin >> reward;) {
        for (auto &value : observation.values) {
            double number;
            if (!(std::cin >> number)) {
                std::cerr << "The observation lacks a number.\n";
                return 1;
            }
            value = number;
        }
        if (const int status = policy_act(&observation, reward, &state, &decision, workspace.get())) {
            std::cerr << "There is no action: the status is " << status << ".\n";
            return 1;
        }
        for (const auto part : decision.action) std::cout << +part << ' ';
        std::cout << std::endl;
    }
}
