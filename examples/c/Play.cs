// Asks the CartPole policy for one action, through a shared library. In Unity, that goes in Assets/Plugins.
//
//   rlexport export cartpole -o policy.c
//   cc -O3 -shared -fPIC policy.c -o libpolicy.so -lm
//   mcs examples/c/Play.cs -out:Play.exe && mono Play.exe
using System;
using System.Runtime.InteropServices;

static class Play
{
    // As policy.h has it. Another policy has other sizes.
    [StructLayout(LayoutKind.Sequential)]
    struct Decision
    {
        public long Action;
        [MarshalAs(UnmanagedType.ByValArray, SizeConst = 2)] public float[] DistInputs;
        public float Logp;
    }

    [DllImport("policy")] static extern UIntPtr policy_state_size();
    [DllImport("policy")] static extern UIntPtr policy_workspace_size();
    [DllImport("policy")] static extern void policy_reset([In, Out] long[] state);
    [DllImport("policy")]
    static extern int policy_act(
        float[] observation, float reward, [In, Out] long[] state, out Decision decision, long[] workspace);

    static long[] Aligned(UIntPtr bytes) => new long[(bytes.ToUInt64() + 7) / 8];

    static int Main()
    {
        long[] state = Aligned(policy_state_size()), workspace = Aligned(policy_workspace_size());
        policy_reset(state);
        Decision decision;
        int status = policy_act(new[] { 0.01f, 0.02f, -0.03f, 0.04f }, 0, state, out decision, workspace);
        Console.WriteLine(status == 0 ? $"Action: {decision.Action}" : $"There is no action: the status is {status}.");
        return status;
    }
}
