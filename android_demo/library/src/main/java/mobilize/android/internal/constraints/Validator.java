package mobilize.android.internal.constraints;

import static mobilize.android.internal.base.Json.list;
import static mobilize.android.internal.base.Json.listOf;
import static mobilize.android.internal.base.Json.map;

import java.math.BigDecimal;
import java.util.Collections;
import java.util.HashMap;
import java.util.IdentityHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.stream.IntStream;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Schemas;
import mobilize.android.internal.base.Shared;
import mobilize.android.internal.base.Text;

/** Checks a value against a JSON Schema. A schema with a keyword that this can't check is refused. */
final class Validator {
    static final List<String> BOUNDS =
            listOf("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf");
    private static final List<String> UNCHECKED =
            listOf("unevaluatedItems", "unevaluatedProperties", "dependencies", "$dynamicRef", "$recursiveRef");

    private final Map<String, Object> root;
    private final Map<String, Regex> patterns = new HashMap<>();

    /** Throws IllegalArgumentException for a schema that can't be used. */
    Validator(Map<String, Object> schema) {
        root = schema;
        requireUsable(schema, Collections.newSetFromMap(new IdentityHashMap<>()));
    }

    private void requireUsable(Object schema, Set<Object> seen) {
        for (Map<String, Object> node : Schemas.subschemas(schema)) {
            if (!seen.add(node)) {
                continue;
            }
            node.forEach((key, value) -> {
                if (UNCHECKED.contains(key) || !isWellFormed(key, value)) {
                    String fault = UNCHECKED.contains(key) ? "isn't supported" : "can't be " + Json.write(value);
                    throw new IllegalArgumentException(
                            "The JSON Schema is not valid: its `" + key + "` " + Text.brief(fault) + ".");
                }
            });
            map(node.get("patternProperties")).keySet().forEach(this::regex);
            Json.listed(Schemas.patternOf(node)).forEach(pattern -> regex((String) pattern));
            if (node.get("$ref") instanceof String reference) {
                if (!isSchema(Schemas.targetOf(reference, root))) {
                    throw new IllegalArgumentException(
                            "The JSON Schema has no part at its `$ref` " + Text.brief(reference)
                                    + ". Define it there.");
                }
                requireUsable(Schemas.targetOf(reference, root), seen);
            }
        }
    }

    private static boolean isWellFormed(String key, Object value) {
        if (key.matches("(min|max)(Length|Items|Properties|Contains)")) {
            return hasType(value, "integer") && Json.exact(value).signum() >= 0;
        } else if (BOUNDS.contains(key)) {
            return value instanceof Number && (!key.equals("multipleOf") || Json.exact(value).signum() > 0);
        } else if (list(Shared.SCHEMA_TABLES).contains(key)) {
            return value instanceof Map && map(value).values().stream().allMatch(Validator::isSchema);
        } else if (key.matches("(any|one|all)Of|prefixItems") || (key.equals("items") && value instanceof List)) {
            return !list(value).isEmpty() && list(value).stream().allMatch(Validator::isSchema);
        }
        return switch (key) {
            case "type" -> !Json.listed(value).isEmpty() && Schemas.TYPES.containsAll(Json.listed(value));
            case "required" -> value instanceof List && list(value).stream().allMatch(String.class::isInstance);
            case "enum" -> value instanceof List;
            case "pattern", "format", "$ref" -> value instanceof String;
            default -> !list(Shared.SCHEMA_KEYWORDS).contains(key) || isSchema(value);
        };
    }

    private static boolean isSchema(Object value) {
        return value instanceof Map || value instanceof Boolean;
    }

    /** Why a value doesn't fit, or null if it does. */
    String fault(Object value) {
        return fault(value, root, "$");
    }

    private String fault(Object value, Object schema, String path) {
        Map<String, Object> node = map(schema);
        for (String key : node.keySet()) {
            if (!holds(key, node, value)) {
                return "at " + path + ", " + Text.brief(Json.write(value)) + " doesn't meet `" + key + "`";
            }
        }
        String fault = Boolean.FALSE.equals(schema) ? "at " + path + ", no value is allowed" : null;
        if (fault == null && node.get("$ref") instanceof String reference) {
            fault = fault(value, Schemas.targetOf(reference, root), path);
        }
        List<Object> first = Schemas.firstItems(node);
        for (int i = 0; fault == null && i < list(value).size(); i++) {
            Object own = i < first.size() ? first.get(i) : Schemas.otherItems(node);
            fault = fault(list(value).get(i), own, path + "[" + i + "]");
        }
        for (Map.Entry<String, Object> field : map(value).entrySet()) {
            for (Object own : schemasOf(field.getKey(), node)) {
                fault = fault == null ? fault(field.getValue(), own, path + "." + field.getKey()) : fault;
            }
        }
        return fault;
    }

    private List<Object> schemasOf(String key, Map<String, Object> node) {
        List<Object> schemas = listOf(Json.listed(Json.at(node, "properties", key)).toArray());
        map(node.get("patternProperties")).forEach((pattern, schema) -> {
            if (regex(pattern).isIn(key)) {
                schemas.add(schema);
            }
        });
        return schemas.isEmpty() ? Json.listed(node.get("additionalProperties")) : schemas;
    }

    private boolean fits(Object value, Object schema) {
        return fault(value, schema, "") == null;
    }

    /** Whether a value meets one keyword. Those that give a schema to an item or a property are left to the caller. */
    private boolean holds(String key, Map<String, Object> node, Object value) {
        Object given = node.get(key);
        return switch (key) {
            case "type" -> Json.listed(given).stream().anyMatch(type -> hasType(value, (String) type));
            case "const" -> Json.same(given, value);
            case "enum" -> list(given).stream().anyMatch(choice -> Json.same(choice, value));
            case "allOf" -> list(given).stream().allMatch(part -> fits(value, part));
            case "anyOf" -> list(given).stream().anyMatch(part -> fits(value, part));
            case "oneOf" -> list(given).stream().filter(part -> fits(value, part)).count() == 1;
            case "not" -> !fits(value, given);
            case "if" -> fits(value, node.get(fits(value, given) ? "then" : "else"));
            default -> value instanceof Number ? numberHolds(key, given, Json.exact(value))
                    : value instanceof String text ? textHolds(key, node, text)
                    : value instanceof List ? listHolds(key, node, list(value))
                    : !(value instanceof Map) || objectHolds(key, given, map(value));
        };
    }

    private static boolean numberHolds(String key, Object given, BigDecimal number) {
        return switch (key) {
            case "minimum" -> number.compareTo(Json.exact(given)) >= 0;
            case "maximum" -> number.compareTo(Json.exact(given)) <= 0;
            case "exclusiveMinimum" -> number.compareTo(Json.exact(given)) > 0;
            case "exclusiveMaximum" -> number.compareTo(Json.exact(given)) < 0;
            case "multipleOf" -> Double.isFinite(number.doubleValue())
                    && number.remainder(Json.exact(given)).signum() == 0;
            default -> true;
        };
    }

    private boolean textHolds(String key, Map<String, Object> node, String text) {
        if (key.equals("pattern") || key.equals("format")) {
            return Schemas.patternOf(node) == null || regex(Schemas.patternOf(node)).isIn(text);
        }
        return sizeHolds(key, node.get(key), "Length", text.codePointCount(0, text.length()));
    }

    private boolean listHolds(String key, Map<String, Object> node, List<Object> items) {
        if (key.equals("contains")) {
            long count = items.stream().filter(item -> fits(item, node.get(key))).count();
            return count >= Json.integer(node.get("minContains"), 1)
                    && count <= Json.integer(node.get("maxContains"), count);
        } else if (key.equals("uniqueItems") && Json.isTrue(node.get(key))) {
            return IntStream.range(0, items.size())
                    .noneMatch(i -> items.subList(0, i).stream().anyMatch(item -> Json.same(item, items.get(i))));
        }
        return sizeHolds(key, node.get(key), "Items", items.size());
    }

    private boolean objectHolds(String key, Object given, Map<String, Object> fields) {
        Set<String> keys = fields.keySet();
        return switch (key) {
            case "required" -> keys.containsAll(list(given));
            case "propertyNames" -> keys.stream().allMatch(name -> fits(name, given));
            case "dependentRequired" -> keys.stream().allMatch(name -> keys.containsAll(list(Json.at(given, name))));
            case "dependentSchemas" -> keys.stream().allMatch(name -> fits(fields, Json.at(given, name)));
            default -> sizeHolds(key, given, "Properties", fields.size());
        };
    }

    private static boolean sizeHolds(String key, Object given, String measure, int size) {
        long limit = Json.integer(given, 0);
        return key.equals("min" + measure) ? size >= limit : !key.equals("max" + measure) || size <= limit;
    }

    private static boolean hasType(Object value, String type) {
        if (value instanceof Number) {
            return type.equals("number")
                    || (type.equals("integer") && Json.exact(value).stripTrailingZeros().scale() <= 0);
        }
        return Schemas.typeOf(value).equals(type);
    }

    private Regex regex(String pattern) {
        return patterns.computeIfAbsent(pattern, Regex::new);
    }
}
