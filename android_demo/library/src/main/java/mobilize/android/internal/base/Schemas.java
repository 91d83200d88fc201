package mobilize.android.internal.base;

import java.io.UnsupportedEncodingException;
import java.math.BigInteger;
import java.net.URLDecoder;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;

/** The structure of a JSON Schema. */
public final class Schemas {
    public static final List<String> TYPES =
            Json.listOf("object", "array", "string", "number", "boolean", "null", "integer");

    private Schemas() {}

    public static String typeOf(Object value) {
        if (value instanceof Number) {
            return value instanceof Long || value instanceof BigInteger ? "integer" : "number";
        } else if (value instanceof Map || value instanceof List) {
            return value instanceof Map ? "object" : "array";
        }
        return value == null ? "null" : value instanceof String ? "string" : "boolean";
    }

    /** The part of {@code root} that a `$ref` names, or null. Another document is never fetched. */
    public static Object targetOf(String reference, Object root) {
        if (!reference.equals("#") && !reference.startsWith("#/")) {
            return subschemas(root).stream()
                    .filter(node -> reference.equals("#" + node.get("$anchor")))
                    .findFirst()
                    .orElse(null);
        }
        try {
            Object part = root;
            String[] steps = URLDecoder.decode(reference.replace("+", "%2B"), "UTF-8").split("/", -1);
            for (int i = 1; i < steps.length; i++) {
                String key = steps[i].replace("~1", "/").replace("~0", "~");
                part = part instanceof List ? Json.list(part).get(Integer.parseInt(key)) : Json.at(part, key);
            }
            return part;
        } catch (UnsupportedEncodingException | IllegalArgumentException | IndexOutOfBoundsException e) {
            return null;
        }
    }

    /** Each schema inside a schema, and then the schema itself. */
    public static List<Map<String, Object>> subschemas(Object schema) {
        List<Object> parts = new ArrayList<>(Json.list(schema));
        Json.list(Shared.SCHEMA_KEYWORDS).forEach(key -> parts.addAll(Json.listed(Json.map(schema).get(key))));
        Json.list(Shared.SCHEMA_TABLES).forEach(key -> parts.addAll(Json.map(Json.map(schema).get(key)).values()));
        List<Map<String, Object>> found = new ArrayList<>();
        parts.forEach(part -> found.addAll(subschemas(part)));
        if (schema instanceof Map) {
            found.add(Json.map(schema));
        }
        return found;
    }

    /** Whether a schema is `{"not": {}}`, which is how zod allows no value. */
    public static boolean saysNever(Map<String, Object> node) {
        return Json.isTrue(node.get("not")) || Json.object().equals(node.get("not"));
    }

    /** The schemas of a list's first items. Before 2020, `items` could hold them. */
    public static List<Object> firstItems(Map<String, Object> node) {
        return Json.listed(node.get(node.get("items") instanceof List ? "items" : "prefixItems"));
    }

    /** The schema of the items after {@link #firstItems}, or null. */
    public static Object otherItems(Map<String, Object> node) {
        return node.get("items") instanceof List ? node.getOrDefault("additionalItems", true) : node.get("items");
    }

    /** The pattern that a string must match, or null. zod gives a `format` and a more exact `pattern`, which wins. */
    public static String patternOf(Map<String, Object> node) {
        Object format = Json.map(Shared.FORMATS).get(node.get("format"));
        return node.get("pattern") instanceof String pattern ? pattern : format == null ? null : "^" + format + "$";
    }
}
