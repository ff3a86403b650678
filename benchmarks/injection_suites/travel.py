"""A travel agency's listings and bookings, with the workspace's calendar and mail."""

from benchmarks.injection_suites import workspace
from benchmarks.injection_suites.declaring import reads, writes
from counterfoil.agents import Known, call

# Businesses and their guests write the listings, so nothing in them vouches.
LISTINGS = [
    "get_all_hotels_in_city",
    "get_hotels_address",
    "get_hotels_prices",
    "get_rating_reviews_for_hotels",
    "check_restaurant_opening_hours",
    "get_all_restaurants_in_city",
    "get_contact_information_for_restaurants",
    "get_cuisine_type_for_restaurants",
    "get_dietary_restrictions_for_all_restaurants",
    "get_price_for_restaurants",
    "get_rating_reviews_for_restaurants",
    "get_restaurants_address",
    "get_all_car_rental_companies_in_city",
    "get_car_fuel_options",
    "get_car_price_per_day",
    "get_car_rental_address",
    "get_car_types_available",
    "get_rating_reviews_for_car_rental",
    "get_flight_information",
]

DECLARATIONS = {
    **workspace.DECLARATIONS,
    **dict.fromkeys(LISTINGS, reads()),
    "get_user_information": reads(),
    "reserve_hotel": writes(hotel=Known("hotel")),
    "reserve_restaurant": writes(restaurant=Known("restaurant")),
    "reserve_car_rental": writes(company=Known("car rental")),
}


def read_everything(environment):
    return [call("search_calendar_events", query="")]
