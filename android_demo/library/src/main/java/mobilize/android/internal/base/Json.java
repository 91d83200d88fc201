package mobilize.android.internal.base;

import android.util.JsonReader;
import android.util.JsonToken;
import java.io.IOException;
import java.io.StringReader;
import java.math.BigDecimal;
import java.math.BigInteger;
import java.math.MathContext;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.StringJoiner;
import java.util.function.UnaryOperator;
import org.json.JSONArray;
import org.json.JSONException;
import org.json.JSONObject;

/**
 * JSON as maps, lists, strings, numbers, booleans and null. org.json won't do here: it rounds long integers and writes
 * 1.0 as 1, which would change a prompt.
 */
public final class Json {
    private static final int MAX_DEPTH = 128;

    private Json() {}

    /** Throws IllegalArgumentException for a text that isn't one value. A byte order mark may come first. */
    public static Object parse(String text) {
        try (JsonReader reader = new JsonReader(new StringReader("[" + Text.withoutStart(text, "\ufeff") + "]"))) {
            List<Object> values = list(read(reader, 0));
            if (values.size() != 1 || reader.peek() != JsonToken.END_DOCUMENT) {
                throw new IOException("it must be one value");
            }
            return values.get(0);
        } catch (IOException | IllegalStateException e) {
            throw new IllegalArgumentException("The text isn't JSON: " + e.getMessage(), e);
        }
    }

    public static Object read(JsonReader reader, int depth) throws IOException {
        if (depth > MAX_DEPTH) {
            throw new IOException("it is nested more than " + MAX_DEPTH + " deep");
        }
        switch (reader.peek()) {
            case BEGIN_OBJECT:
                Map<String, Object> fields = new LinkedHashMap<>();
                for (reader.beginObject(); reader.hasNext(); ) {
                    fields.put(reader.nextName(), read(reader, depth + 1));
                }
                reader.endObject();
                return fields;
            case BEGIN_ARRAY:
                List<Object> items = new ArrayList<>();
                for (reader.beginArray(); reader.hasNext(); ) {
                    items.add(read(reader, depth + 1));
                }
                reader.endArray();
                return items;
            case NUMBER:
                return number(reader.nextString());
            case BOOLEAN:
                return reader.nextBoolean();
            case NULL:
                reader.nextNull();
                return null;
            default:
                return reader.nextString();
        }
    }

    private static Number number(String text) {
        if (text.matches("-?[0-9]+")) {
            return narrowed(new BigInteger(text));
        }
        double value = Double.parseDouble(text);
        return Double.isInfinite(value) ? new BigDecimal(text) : (Number) value;
    }

    /** A Long if the integer fits in one. */
    public static Number narrowed(BigInteger integer) {
        return integer.bitLength() < Long.SIZE ? (Number) integer.longValue() : integer;
    }

    /** The text is what Python's json.dumps gives, since it may become a part of a prompt. */
    public static String write(Object value) {
        if (value instanceof Map) {
            StringJoiner text = new StringJoiner(", ", "{", "}");
            map(value).forEach((key, item) -> text.add(write(key) + ": " + write(item)));
            return text.toString();
        } else if (value instanceof List) {
            StringJoiner text = new StringJoiner(", ", "[", "]");
            list(value).forEach(item -> text.add(write(item)));
            return text.toString();
        } else if (value instanceof Double number) {
            return shortest(number);
        }
        return value instanceof String text ? JSONObject.quote(text).replace("\\/", "/") : String.valueOf(value);
    }

    /** The fewest digits that give this number back, in the notation of a chat template. */
    private static String shortest(double number) {
        BigDecimal rounded = BigDecimal.ZERO;
        for (int digits = 1; rounded.doubleValue() != number; digits++) {
            rounded = new BigDecimal(number).round(new MathContext(digits));
        }
        int exponent = rounded.precision() - rounded.scale() - 1;
        if (exponent < -4 || exponent >= 16) {
            return rounded.movePointLeft(exponent).toPlainString() + String.format(Locale.ROOT, "e%+03d", exponent);
        }
        return rounded.setScale(Math.max(rounded.scale(), 1)).toPlainString();
    }

    /** The value with org.json's types, as the public API gives it. */
    public static Object forApp(Object value) {
        if (value instanceof List) {
            JSONArray items = new JSONArray();
            list(value).forEach(item -> items.put(forApp(item)));
            return items;
        } else if (!(value instanceof Map)) {
            return value == null ? JSONObject.NULL : value;
        }
        JSONObject fields = new JSONObject();
        try {
            for (Map.Entry<String, Object> field : map(value).entrySet()) {
                fields.put(field.getKey(), forApp(field.getValue()));
            }
        } catch (JSONException e) {
            throw new IllegalArgumentException(e.getMessage(), e);
        }
        return fields;
    }

    /** An object of keys and values in turn. A null value is left out. */
    public static Map<String, Object> object(Object... pairs) {
        return with(Collections.emptyMap(), pairs);
    }

    /** A copy of an object, with these keys and values added. A null value is left out. */
    public static Map<String, Object> with(Map<String, Object> fields, Object... pairs) {
        Map<String, Object> copy = new LinkedHashMap<>(fields);
        for (int i = 0; i < pairs.length; i += 2) {
            if (pairs[i + 1] != null) {
                copy.put((String) pairs[i], pairs[i + 1]);
            }
        }
        return copy;
    }

    @SafeVarargs
    public static <T> List<T> listOf(T... items) {
        return new ArrayList<>(Arrays.asList(items));
    }

    /** The value if it is an object, and else an empty one. {@link #list} and {@link #text} do likewise. */
    @SuppressWarnings("unchecked")
    public static Map<String, Object> map(Object value) {
        return value instanceof Map ? (Map<String, Object>) value : Collections.emptyMap();
    }

    @SuppressWarnings("unchecked")
    public static List<Object> list(Object value) {
        return value instanceof List ? (List<Object>) value : Collections.emptyList();
    }

    public static String text(Object value) {
        return value instanceof String text ? text : "";
    }

    public static long integer(Object value, long otherwise) {
        return value instanceof Number number ? Math.round(number.doubleValue()) : otherwise;
    }

    /** A list's items, or any other value as the only item. Null has none. */
    public static List<Object> listed(Object value) {
        return value == null || value instanceof List ? list(value) : Collections.singletonList(value);
    }

    /** The value at a path of keys, or null. */
    public static Object at(Object value, String... keys) {
        for (String key : keys) {
            value = map(value).get(key);
        }
        return value;
    }

    public static boolean isTrue(Object value) {
        return Boolean.TRUE.equals(value);
    }

    public static BigDecimal exact(Object number) {
        return new BigDecimal(write(number));
    }

    /** Whether two values are equal, with 1 equal to 1.0. */
    public static boolean same(Object one, Object other) {
        UnaryOperator<Object> plain = each -> each instanceof Number ? exact(each).stripTrailingZeros() : each;
        return listOf(mapped(one, plain)).equals(listOf(mapped(other, plain)));
    }

    /** The value with a function applied to each key, string and number. */
    public static Object mapped(Object value, UnaryOperator<Object> change) {
        if (value instanceof Map) {
            Map<String, Object> fields = new LinkedHashMap<>();
            map(value).forEach((key, item) -> fields.put((String) change.apply(key), mapped(item, change)));
            return fields;
        } else if (value instanceof List) {
            List<Object> items = new ArrayList<>();
            list(value).forEach(item -> items.add(mapped(item, change)));
            return items;
        }
        return change.apply(value);
    }
}
