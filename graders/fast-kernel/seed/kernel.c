#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PRIME 65521

static void multiply(size_t size, const uint16_t *left, const uint16_t *right, uint16_t *out) {
    for (size_t i = 0; i < size; i++)
        for (size_t j = 0; j < size; j++) {
            uint64_t sum = 0;
            for (size_t k = 0; k < size; k++)
                sum += (uint64_t)left[i * size + k] * right[k * size + j];
            out[i * size + j] = sum % PRIME;
        }
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    size_t size = atoi(argv[1]), count = atoi(argv[2]), cells = size * size;
    uint16_t *a = calloc(cells, 2), *diagonals = calloc(count * size, 2);
    uint16_t *factor = calloc(cells, 2), *product = calloc(cells, 2), *next = calloc(cells, 2);
    if (fread(a, 2, cells, stdin) != cells || fread(diagonals, 2, count * size, stdin) != count * size)
        return 2;

    for (size_t i = 0; i < size; i++)
        product[i * size + i] = 1;
    for (size_t step = 0; step < count; step++) {
        memcpy(factor, a, 2 * cells);
        for (size_t i = 0; i < size; i++)
            factor[i * size + i] = (a[i * size + i] + diagonals[step * size + i]) % PRIME;
        multiply(size, product, factor, next);
        memcpy(product, next, 2 * cells);
    }

    fwrite(product, 2, cells, stdout);
    return 0;
}
