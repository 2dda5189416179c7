// So many threads are alive at once, and each runs so many instructions.
#include <pthread.h>
#include <stdlib.h>

static pthread_barrier_t barrier;

void *spin(void *instructions) {
    long turns = (long)instructions / 2;
    pthread_barrier_wait(&barrier);
    __asm__ volatile("1: dec %0; jnz 1b" : "+r"(turns));
    return NULL;
}

int main(int count, char **arguments) {
    if (count != 3)
        return 2;
    const int number = atoi(arguments[1]);
    pthread_t threads[number];
    pthread_barrier_init(&barrier, NULL, number);
    for (int index = 0; index < number; index++)
        pthread_create(&threads[index], NULL, spin, (void *)atol(arguments[2]));
    for (int index = 0; index < number; index++)
        pthread_join(threads[index], NULL);
}
