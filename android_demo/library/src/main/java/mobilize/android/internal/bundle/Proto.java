package mobilize.android.internal.bundle;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Consumer;

/** Reads a protocol buffer with no generated code. A field is its number, and has its default value if it is absent. */
final class Proto {
    private final Map<Integer, List<Object>> fields = new HashMap<>();

    /** Damage causes a BufferUnderflowException or an IllegalArgumentException. */
    Proto(byte[] message) {
        ByteBuffer bytes = ByteBuffer.wrap(message).order(ByteOrder.LITTLE_ENDIAN);
        while (bytes.hasRemaining()) {
            long tag = varint(bytes);
            Object value = switch ((int) tag & 7) {
                case 0 -> varint(bytes);
                case 1 -> bytes.getDouble();
                case 2 -> take(bytes, varint(bytes));
                case 5 -> bytes.getFloat();
                default -> throw new IllegalArgumentException("an unknown type of field");
            };
            fields.computeIfAbsent((int) (tag >> 3), number -> new ArrayList<>()).add(value);
        }
    }

    boolean has(int field) {
        return fields.containsKey(field);
    }

    Number number(int field) {
        return last(field) instanceof Number number ? number : 0;
    }

    String text(int field) {
        return last(field) instanceof byte[] bytes ? new String(bytes, UTF_8) : "";
    }

    Proto message(int field) {
        return new Proto(last(field) instanceof byte[] bytes ? bytes : new byte[0]);
    }

    void forEach(int field, Consumer<Proto> action) {
        all(field).forEach(value -> action.accept(new Proto(value instanceof byte[] bytes ? bytes : new byte[0])));
    }

    List<Integer> integers(int field) {
        List<Integer> integers = new ArrayList<>();
        for (Object value : all(field)) {
            if (value instanceof Number number) {
                integers.add(number.intValue());
                continue;
            }
            for (ByteBuffer packed = ByteBuffer.wrap((byte[]) value); packed.hasRemaining(); ) {
                integers.add((int) varint(packed));
            }
        }
        return integers;
    }

    private List<Object> all(int field) {
        return fields.getOrDefault(field, Collections.emptyList());
    }

    private Object last(int field) {
        return has(field) ? all(field).get(all(field).size() - 1) : null;
    }

    private static long varint(ByteBuffer bytes) {
        long value = 0;
        for (int shift = 0; ; shift += 7) {
            byte next = bytes.get();
            value |= (next & 0x7fL) << shift;
            if (next >= 0) {
                return value;
            }
        }
    }

    private static byte[] take(ByteBuffer bytes, long count) {
        if (count < 0 || count > bytes.remaining()) {
            throw new IllegalArgumentException("a field is cut short");
        }
        byte[] taken = new byte[(int) count];
        bytes.get(taken);
        return taken;
    }
}
