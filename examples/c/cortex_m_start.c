/* The least that starts a program on QEMU's Cortex-M4 board. Your board's own start-up code takes its place.

   rlexport export cartpole -o policy.c --float32
   arm-none-eabi-gcc -O2 -mcpu=cortex-m4 -mfloat-abi=hard --specs=rdimon.specs -Wl,--section-start=.vectors=0 \
       examples/c/cortex_m_start.c policy.c policy_test.c -lm -o test.elf
   qemu-system-arm -M mps2-an386 -nographic -semihosting -kernel test.elf
*/
#include <stdint.h>

void _start(void); /* newlib's, which calls main. */

static void reset(void)
{
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* CPACR: turn the floating-point unit on. */
    __asm__ volatile("dsb\n isb");
    _start();
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t stack_top;
    void (*reset)(void);
} vectors = {0x20400000, reset};
